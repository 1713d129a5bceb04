"""Run searches on a cluster that `ray up` started.

The client (the user's machine) runs `agent` on the head node over SSH. The agent starts each search
as a detached job, which survives the connection.
"""

"""The values of `model.scale` that select a fault.

This is a separate module, to test that a plug-in's sibling imports are sent to the workers.
"""

EXCEPTION, OUT_OF_MEMORY, NAN_OUTPUT, PROCESS_KILL, TRANSIENT_EXCEPTION = 2.0, 3.0, 4.0, 5.0, 6.0

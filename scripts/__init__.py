"""Setup scripts for this project and for cluster nodes, and the cluster integration test."""

"""The cluster integration test: a real cluster whose hosts are namespaces on one machine."""

"""The build, shared by setup.py and the tests. It is not installed."""

"""Other engines. Each is run by a Python of its own, which need not have tokenmill."""

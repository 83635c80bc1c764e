"""The one form of a request that every API becomes, and its run on the engine."""

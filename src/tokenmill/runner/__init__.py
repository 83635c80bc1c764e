"""Runs the steps of the engine on the native kernels."""

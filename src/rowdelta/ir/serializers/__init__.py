"""Stores the settings of modules, and rebuilds real modules from them."""

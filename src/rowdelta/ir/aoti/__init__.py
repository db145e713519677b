"""Compiles a program to an AOTInductor package, and runs such a package."""

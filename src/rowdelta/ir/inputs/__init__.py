"""Checks a request, and converts it to a program's flat inputs."""

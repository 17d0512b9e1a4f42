"""Checks a command, and executes its tasks in this process or on workers."""

"""Profiles, the run store, and the execution of what the store lacks."""

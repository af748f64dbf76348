"""Checks of what is released: the packages, the public surfaces and the stored formats."""

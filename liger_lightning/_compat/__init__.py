"""This package holds every use of a private name of another library. tests/compat fails when one moves."""

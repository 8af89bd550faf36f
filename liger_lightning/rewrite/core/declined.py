"""With this exception, any part of the rewrite leaves a module alone."""


class Declined(Exception):
    """A module is not rewritten, or a fast path is not taken. The message is the reason for the report."""

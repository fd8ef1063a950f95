"""Failures that a client is told about."""


class Refusal(Exception):
    """A request that ends with this status, and with the message as its body."""

    status = 500


class Invalid(Refusal):
    status = 400


class NotFound(Refusal):
    status = 404


class KernelDied(Refusal):
    """The kernel ended, or could not start."""

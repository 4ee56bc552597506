"""Python imports this as it starts, so it reaches every process that a command starts on the stand-in."""

from tests.cuda.standin import hooks

hooks.install()

"""What every script needs of the operating system. This folder is internal."""

from runtime.messages import UserError, say

__all__ = ["UserError", "say"]

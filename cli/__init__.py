"""The gputrim command."""

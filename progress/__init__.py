"""Lets a job tell gputrim how much useful work it has done."""

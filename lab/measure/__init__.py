"""The check, the timing that follows it, and the statistics of both."""

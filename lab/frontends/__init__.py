"""One module per kind of kernel. Each turns a launch into compiled code and parameter bytes."""

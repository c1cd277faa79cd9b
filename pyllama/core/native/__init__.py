"""The engine's process-wide parts: ownership of pointers, devices, plugins and threads."""

"""Process groups, transports, the control plane and the launcher."""

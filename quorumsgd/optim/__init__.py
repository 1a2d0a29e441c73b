"""The server's update: a torch optimizer and a schedule for its learning rate."""

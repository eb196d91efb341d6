"""From settings to a job that can start: its first weights, its batch size, its folder and its checks."""

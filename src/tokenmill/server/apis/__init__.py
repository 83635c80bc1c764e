"""The wire formats. Each turns its request into a job, and the job's events into its reply."""

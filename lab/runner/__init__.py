"""From targets to stored results. The parent process schedules and stores; users' code runs only in workers."""

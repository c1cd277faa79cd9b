"""What any program needs: checks, atomic files, child processes and the machine's limits."""

"""What every package uses: errors, phrases for messages, argument checks, the base of values, threads. No torch."""

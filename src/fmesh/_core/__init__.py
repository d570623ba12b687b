"""What every package uses: errors, phrases for messages, argument checks, and the base of values. No torch."""

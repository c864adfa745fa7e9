"""What every layer needs: errors, settings, files, tables and progress."""

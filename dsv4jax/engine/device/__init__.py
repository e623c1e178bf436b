"""The programs that each device runs. Everything here is traced."""

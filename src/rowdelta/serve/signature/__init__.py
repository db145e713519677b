"""How a program looks to clients: its inputs and outputs as named arrays."""

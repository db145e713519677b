"""Serve the newest weights, from the log alone."""

import torch
from torchrec import KeyedJaggedTensor

import rowdelta

replica = rowdelta.Replica.open("log")

with replica.follow(), torch.inference_mode():
    # User 7 with movie 2, and user 7 with movie 3.
    values, lengths = torch.tensor([7, 7, 2, 3]), torch.tensor([1, 1, 1, 1])
    request = KeyedJaggedTensor(["user", "movie"], values, lengths=lengths)
    even, odd = replica(request).sigmoid().tolist()

print(f"seq {replica.position.seq}: movie 2 scores {even:.2f}, and movie 3 scores {odd:.2f}")

"""Export the model once, then train it and publish what changes."""

import torch
from model import Ranker, next_batch
from torch.nn.functional import binary_cross_entropy_with_logits

import rowdelta

torch.manual_seed(0)
model = Ranker()

example, _ = next_batch()
program = rowdelta.export(model, (example,))

tracker = rowdelta.track(model)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)

with rowdelta.Publisher(tracker, "log", program=program, resume=True) as publisher:
    publisher.publish()
    for step in range(1, 51):
        features, clicks = next_batch()
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(model(features), clicks).backward()
        optimizer.step()
        if step % 10 == 0:
            seq = publisher.publish(metadata={"step": step})

print(f"published up to seq {seq}")

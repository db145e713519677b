"""Tracking inside ``torch.export`` programs: export, save, load, rebuild and compile."""

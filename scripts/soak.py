"""Kill, resume, interrupt and fork trainers and replicas, damage and roll back their log, and check
every state that a replica serves, alone or on shared tables, against what its trainer saved.
Kill and restore other trainers, and check them against one that was never stopped.
Check the answers of a server that merges requests, over HTTP and gRPC.
"""

import argparse
import collections
import contextlib
import errno
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import rowdelta
import soak_row_store
import soak_server
from rowdelta.log.storage.store import LocalStore
from soak_host import Host
from soak_recovery import Recovery

ROWS, DIM = 5000, 16
UNTRAINED = 200  # the first rows; they get the unseen writes
SNAPSHOT_EVERY = 10
FILE_FAULTS = ("truncate", "flip", "delete", "duplicate")
FAULTS = (*FILE_FAULTS, "second writer", "other model", "rollback", "compact", "fork", "none")
FENCED, REFUSED = 3, 4  # a trainer's exit codes
EVENTS = (
    "interrupted publish",
    "unseen write",
    "forked trainer",
    "resumed trainer",
    "refused restart",
)


def new_model(rows: int = ROWS) -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(rows, DIM), nn.Linear(DIM, 1))


def quiet() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
    sys.unraisablehook = lambda _: None  # an interrupt that lands in a finalizer


def is_interrupted(call: Callable[[], object], seconds: float) -> bool:
    """Run ``call`` with a real signal due after ``seconds``, as from Ctrl-C."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False


def holds_in_a_fork(check: Callable[[], bool]) -> bool:
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


class Trainer:
    """Publishes until it is killed or fenced, through a store that fails now and then."""

    def __init__(self, folder: Path, seed: int, rows: int, events: Any) -> None:
        torch.manual_seed(seed)
        self.folder, self.seed, self.rng, self.events = folder, seed, random.Random(seed), events
        self.model = new_model(rows)
        resume = self.rng.random() < 0.6
        if resume:
            self.restore()
        self.optimizer = torch.optim.Adagrad(self.model.parameters())
        self.tracker = rowdelta.track(self.model)
        options = {"file_bytes": 50_000, "retries": 1, "backoff": 0.001}
        options |= {"program": folder / f"{rows}.pt2", "resume": resume}
        options["override_rollback"] = self.rng.random() < 0.7
        self.publisher = rowdelta.Publisher(
            self.tracker, folder / "log", snapshot_every=SNAPSHOT_EVERY, **options
        )
        self.last_seq: float = 0  # no publish so far has had a higher one
        self.unseen: list[tuple[int, torch.Tensor, float]] = []  # row, old value, seq it is due by

    def restore(self) -> None:
        """From some step of the trainer before, unless that had another model."""
        self.count("resumed trainer")
        saved = sorted((self.folder / "states").glob(f"{self.seed - 1}-*"))
        with contextlib.suppress(Exception):  # or it was killed as it saved
            self.model.load_state_dict(torch.load(self.rng.choice(saved))[0])

    def step(self, step: int) -> None:
        self.optimizer.zero_grad()
        ids = torch.randint(UNTRAINED, ROWS, (64, 4))
        self.model(ids).sub(1).square().mean().backward()
        self.optimizer.step()
        weight = self.model[0].weight.data
        self.model[1].bias.data.fill_((self.seed * 4096 + step) / 2**24)  # names the state
        if self.last_seq and self.rng.random() < 0.1 and len(self.unseen) < UNTRAINED:
            row = len(self.unseen)
            self.unseen.append((row, weight[row].clone(), self.last_seq + SNAPSHOT_EVERY))
            weight[row] += 1
            self.count("unseen write")
        saved = self.model.state_dict(), self.unseen
        torch.save(saved, self.folder / "states" / f"{self.seed}-{step}")

        kept = weight[-1].clone()
        if self.rng.random() < 0.02:
            weight[-1] = torch.nan
            self.tracker.mark("0", [len(weight) - 1])
        self.publish({"state": f"{self.seed}-{step}", "seq_at_most": self.last_seq + 1})
        weight[-1] = kept
        if self.rng.random() < 0.005:
            self.count("forked trainer")
            assert holds_in_a_fork(self.refuses_to_publish)

    def publish(self, metadata: dict[str, Any]) -> None:
        def call() -> None:
            self.last_seq = max(self.last_seq, self.publisher.publish(metadata=metadata))

        if not self.last_seq:  # an interrupt would hide the seq at which it has taken over
            seconds = 0.0
        else:
            seconds = self.rng.choice([0, 0, self.rng.uniform(1e-5, 2e-3)])
        try:
            if is_interrupted(call, seconds):
                self.last_seq += 1
                self.count("interrupted publish")
        except rowdelta.FencedError as error:
            if "was rolled back" in str(error):  # its weights are never the rollback's
                self.count("refused restart")
                os._exit(REFUSED)
            os._exit(FENCED)
        except rowdelta.RowDeltaError:
            pass

    def refuses_to_publish(self) -> bool:
        try:
            self.publisher.publish()
        except rowdelta.StreamError:
            return True
        return False

    def count(self, event: str) -> None:
        self.events[EVENTS.index(event)] += 1


def train(folder: Path, seed: int, rows: int, ready: Any, events: Any) -> None:
    quiet()
    rng, write = random.Random(seed), LocalStore._put

    def unreliable(*args: Any, **kwargs: Any) -> None:
        if rng.random() < 0.03:
            raise OSError(rng.choice([errno.ENOSPC, errno.ECONNREFUSED]), "injected")
        write(*args, **kwargs)

    LocalStore._put = unreliable
    trainer = Trainer(folder, seed, rows, events)
    for step in range(4096):
        trainer.step(step)
        ready.value = True


def damage(log: Path, fault: str, rng: random.Random) -> None:
    files = [path for path in log.glob("*/*") if path.suffix != ".tmp"]
    newest = sorted(files, key=lambda path: path.name)[-12:]
    if len(newest) < 2:
        return
    victim, other = rng.sample(newest, 2)
    if fault == "delete":
        victim.unlink()
    elif fault == "duplicate":
        shutil.copy(other, victim)
    elif data := bytearray(victim.read_bytes()):
        data[rng.randrange(len(data))] ^= 1
        victim.write_bytes(data[: len(data) // 2] if fault == "truncate" else data)


class Checker:
    """A replica, and the tally of what it has served."""

    def __init__(self, folder: Path, rng: random.Random, replica: rowdelta.Replica) -> None:
        self.folder, self.rng, self.replica = folder, rng, replica
        self.fleet: rowdelta.Replica | None = None  # opened on a channel
        self.checks = self.interrupts = self.promotions = self.rows_wrong = 0
        self.errors: collections.Counter[str] = collections.Counter()
        self.violations: collections.Counter[str] = collections.Counter()

    def sync_and_check(self) -> None:
        for replica in filter(None, (self.replica, self.fleet)):
            try:
                seconds = self.rng.choice([0, 0, self.rng.uniform(1e-5, 1e-2)])
                self.interrupts += is_interrupted(replica.sync, seconds)
            except rowdelta.RowDeltaError as error:
                self.errors[type(error).__name__] += 1
                self.expect(replica.status.last_error is not None, "an error that status hid")
            if replica.position is not None:
                self.rows_wrong += self.count_wrong_rows(replica)
                self.checks += 1

    def count_wrong_rows(self, replica: rowdelta.Replica) -> int:
        with replica.pinned() as model:
            served, status = model.state_dict(), replica.status
            seed, step = divmod(round(served["1.bias"].item() * 2**24), 4096)
            self.expect(status.metadata["state"] == f"{seed}-{step}", "another state's metadata")
            # A rollback publishes a state again at a later seq.
            seq = min(status.position.seq, status.metadata["seq_at_most"])
            published, unseen = torch.load(self.folder / "states" / f"{seed}-{step}")
            for row, old, due in unseen:
                if seq < due and torch.equal(served["0.weight"][row], old):
                    published["0.weight"][row] = old
            ids = torch.randint(ROWS, (2, 4))
            expected = torch.func.functional_call(new_model(1), published, (ids,))
            self.expect(torch.allclose(replica(ids), expected, atol=1e-5), "a wrong answer")
            wrong = ((served[k] != t).view(len(t), -1).any(dim=1) for k, t in published.items())
            return sum(int(rows.sum()) for rows in wrong)

    def promote(self) -> None:
        """To a recent commit, which may lie before the channel's, or be of another model."""
        log = self.folder / "log"
        with contextlib.suppress(rowdelta.RowDeltaError):
            head = rowdelta.inspect(log)["head"]
            rowdelta.promote(log, head - self.rng.randrange(SNAPSHOT_EVERY))
            self.promotions += 1
            if self.fleet is None:
                self.fleet = rowdelta.Replica.open(log, channel="stable")

    def compare_with_a_late_joiner(self) -> None:
        late = rowdelta.Replica(new_model(), self.folder / "log")
        with contextlib.suppress(rowdelta.RowDeltaError):
            late.sync()
        if late.position is not None and late.position == self.replica.position:
            pairs = late.target.parameters(), self.replica.target.parameters()
            self.expect(all(map(torch.equal, *pairs)), "two states at one position")
            self.expect(late.audit() == [], "a failed audit")

    def roll_back(self) -> None:
        if self.replica.position is None:
            return
        try:
            seq = rowdelta.rollback(self.folder / "log", self.replica.position.seq)
        except rowdelta.RowDeltaError as error:
            self.errors[f"{type(error).__name__} in rollback"] += 1
            return
        late = rowdelta.Replica(new_model(), self.folder / "log")
        with contextlib.suppress(rowdelta.RowDeltaError):
            late.sync()
        self.expect(late.position is not None and late.position.seq >= seq, "a lost rollback")

    def fork_while_following(self) -> None:
        def goes_on() -> bool:
            before = self.replica.position
            for _ in range(400):
                status = self.replica.status
                if status.position != before or status.last_error:
                    return not status.ready or not self.count_wrong_rows(self.replica)
                time.sleep(0.025)
            # A trainer that is fenced or refused leaves nothing to follow.
            return (
                before is not None and before.seq == rowdelta.inspect(self.folder / "log")["head"]
            )

        with self.replica.follow(0.002):
            time.sleep(self.rng.uniform(0, 0.02))
            self.expect(holds_in_a_fork(goes_on), "a frozen or wrong fork")

    def expect(self, holds: bool, violation: str) -> None:
        if not holds:
            self.violations[violation] += 1

    def prune_states(self) -> None:
        """Keep the disk bounded: drop the states of trainers long before those being served."""
        statuses = [replica.status for replica in filter(None, (self.replica, self.fleet))]
        if all(status.ready for status in statuses):
            served = min(int(status.metadata["state"].partition("-")[0]) for status in statuses)
            for path in (self.folder / "states").iterdir():
                if int(path.name.partition("-")[0]) < served - 20:
                    path.unlink()


def serves_a_published_state(folder: Path, replica: rowdelta.Replica) -> bool:
    quiet()
    checker = Checker(folder, random.Random(), replica)
    return not checker.count_wrong_rows(replica) and not checker.violations


class Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        (folder / "states").mkdir()
        for rows in (ROWS, ROWS + 1):
            program = rowdelta.export(new_model(rows), (torch.randint(ROWS, (2, 4)),))
            rowdelta.save(program, folder / f"{rows}.pt2")
        self.folder, self.rng = folder, random.Random(seed)
        self.checker = Checker(folder, self.rng, rowdelta.Replica(new_model(), folder / "log"))
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["rowdelta", "rowdelta.kernels.cpu.marks", "psutil"])
        # Shared without a lock, which a killed process might keep.
        self.events = self.context.RawArray("q", len(EVENTS))
        self.faults: collections.Counter[str] = collections.Counter()
        self.trainers = self.kills = 0
        self.host = Host(folder, self.context, serves_a_published_state, self.rng)
        self.recoveries = [
            Recovery(folder / f"recovery-{ranks}", ranks, self.context, quiet, self.rng)
            for ranks in (1, 2)
        ]
        self.server_events = self.context.RawArray("q", len(soak_server.EVENTS))
        self.stop_server = self.context.Event()
        arguments = folder, seed, self.server_events, self.stop_server, quiet
        self.server = self.context.Process(target=soak_server.soak_server, args=arguments)
        self.server.start()

    def start(self, rows: int = ROWS) -> Any:
        self.trainers += 1
        ready = self.context.RawValue("b")
        arguments = (self.folder, self.trainers, rows, ready, self.events)
        process = self.context.Process(target=train, args=arguments, daemon=True)
        process.start()
        while process.is_alive() and not ready.value:
            time.sleep(0.005)
        return process

    def round(self) -> None:
        rng, checker, fault = self.rng, self.checker, self.rng.choice(FAULTS)
        trainers = [self.start(ROWS + 1 if fault == "other model" else ROWS)]
        if fault == "second writer":
            trainers.append(self.start())
        for _ in range(rng.randrange(1, 8)):
            time.sleep(rng.uniform(0, 0.08))
            if rng.random() < 0.3:
                checker.promote()
            checker.sync_and_check()
        self.host.round()
        if fault == "rollback":
            checker.roll_back()
        elif fault == "compact":
            with contextlib.suppress(rowdelta.RowDeltaError):
                rowdelta.compact(self.folder / "log")
        elif fault == "fork":
            checker.fork_while_following()
        time.sleep(rng.uniform(0, 0.08))

        has_rival = fault in ("second writer", "rollback")
        for trainer in trainers:
            trainer.kill()
            trainer.join()
            self.kills += trainer.exitcode == -signal.SIGKILL
            allowed = [-signal.SIGKILL]
            allowed += [FENCED] if has_rival else []
            allowed += [REFUSED] if self.faults["rollback"] or fault == "rollback" else []
            checker.expect(trainer.exitcode in allowed, "a trainer that crashed or fenced itself")
            trainer.close()
        if fault in FILE_FAULTS:
            damage(self.folder / "log", fault, rng)
        self.faults[fault] += 1
        checker.sync_and_check()
        checker.compare_with_a_late_joiner()
        checker.prune_states()

    def recover_and_audit(self) -> bool:
        """A last trainer, whose retention clears the damage away. Both ends must then be clean."""
        log, model, replica = self.folder / "log", new_model(), self.checker.replica
        optimizer = torch.optim.Adagrad(model.parameters())
        self.host.stop()
        if self.checker.promotions:
            rowdelta.drop_channel(log, "stable")
        program = self.folder / f"{ROWS}.pt2"
        with rowdelta.Publisher(
            rowdelta.track(model), log, keep_snapshots=1, program=program, override_rollback=True
        ) as publisher:
            for step in range(5):
                model(torch.randint(ROWS, (64, 4))).sum().backward()
                optimizer.step()
                seq = publisher.publish(snapshot=step == 1)  # the one that ends the crash loop
            unseen = publisher.audit()

        def equals_the_trainer(served: rowdelta.Replica) -> bool:
            return all(map(torch.equal, model.parameters(), served.target.parameters()))

        is_equal = replica.sync() == seq and equals_the_trainer(replica)
        is_equal = is_equal and self.host.ends_at(seq, equals_the_trainer)
        return is_equal and not (unseen or replica.audit() or rowdelta.verify(log).problems)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--kills", type=int, help="run until this many, up to 3000, whatever time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--row-store", action="store_true", help="soak a server on Valkey instead")
    args = parser.parse_args()
    quiet()

    with tempfile.TemporaryDirectory() as folder:
        if args.row_store:
            return soak_row_store.run(Path(folder), args.seed, args.seconds)
        soak, memory = Soak(Path(folder), args.seed), []
        deadline = time.monotonic() + (args.seconds if args.kills is None else float("inf"))
        try:
            while time.monotonic() < deadline and soak.kills < min(args.kills or 3000, 3000):
                soak.round()
                soak.recoveries[len(memory) % 2].round()
                memory.append(psutil.Process().memory_info().rss)
        finally:
            soak.stop_server.set()
            soak.server.join()
        is_clean = soak.recover_and_audit()
        recovered = {recovery.ranks: recovery.compare() for recovery in soak.recoveries}

    checker, host = soak.checker, soak.host
    checker.expect(host.events["served state"] > 0, "a host that served nothing")
    checker.expect(not host.events["wrong state"], "a wrong state on the host")
    checker.expect(not host.crashes, "a worker that crashed")
    answers = dict(zip(soak_server.EVENTS, soak.server_events, strict=True))
    checker.expect(soak.server.exitcode == 0, "a crash in the server's soak")
    checker.expect(answers["merged request"] > 0, "a server that merged nothing")
    checker.expect(not answers["wrong"], "a wrong answer from the server")
    for counts in recovered.values():
        checker.expect(not counts["wrong"], "a restored trainer that differs")
        checker.expect(not counts["problems"], "a failed restore, or a damaged log of one")
    events = dict(zip(EVENTS, soak.events, strict=True))
    events |= {"interrupted sync": checker.interrupts, "promotion": checker.promotions}
    growth = (memory[-1] - memory[len(memory) // 4]) / 1e6
    print(f"kills survived  {soak.kills}")
    print(f"other faults    {dict(soak.faults)}")
    print(f"throughout      {events}, failed writes and NaN rows")
    print(f"on the host     {dict(host.faults) | host.events}")
    print(f"on the server   {answers}")
    for ranks, counts in recovered.items():
        print(f"on {ranks} rank(s)    {counts}")
    print(f"errors raised   {dict(checker.errors)}")
    print(f"rows wrong      {checker.rows_wrong} in {checker.checks} served states")
    print(f"violations      {dict(checker.violations) or 'none'}")
    print(f"memory growth   {growth:+.1f} MB in the replica, after the first quarter")
    print(f"final audit     {'clean' if is_clean else 'FAILED'}")
    is_sound = checker.checks and not checker.rows_wrong and not checker.violations
    return 0 if is_clean and is_sound else 1


if __name__ == "__main__":
    sys.exit(main())

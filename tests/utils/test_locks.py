import threading

import pytest

import rowdelta
from rowdelta._utils import locks
from rowdelta._utils.worker import Progress, Worker
from tests.support.interrupts import in_another_thread
from tests.support.processes import in_a_fork, wait_until


def test_a_mutex_is_reentrant_times_out_and_is_free_in_a_fork():
    mutex = locks.Mutex("the thing", rowdelta.StreamError, timeout=0.01)
    assert mutex.run(mutex.run, max, 1, 2) == 2
    with pytest.raises(rowdelta.StreamError, match="held the thing"):
        mutex.run(in_another_thread, lambda: mutex.run(int))
    held, forked = threading.Event(), threading.Event()
    holder = threading.Thread(target=mutex.run, args=(lambda: held.set() or forked.wait(),))
    holder.start()
    held.wait()
    join = in_a_fork(lambda: mutex.run(int))
    forked.set()
    holder.join()
    join()
    assert in_another_thread(lambda: mutex.run(int)) == 0


def test_readers_that_always_overlap_do_not_starve_the_writer(monkeypatch):
    monkeypatch.setattr(locks, "FIRST_PATIENCE", 0.001)
    lock, inside, is_written = locks.ReadWriteLock(60), [], threading.Event()

    def read():
        inside.append(1)
        is_written.wait(0.02)
        inside.pop()

    def keep_reading():
        while not is_written.is_set():
            lock.read(read)

    threads = [threading.Thread(target=keep_reading) for _ in range(3)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(inside) == 3)
    seen = []
    lock.write(lambda: (seen.append(len(inside)), is_written.set()))
    for thread in threads:
        thread.join()
    assert seen == [0]


def test_a_worker_runs_jobs_in_order_and_survives_their_errors():
    worker, done = Worker("test", "counting", Progress(60)), []
    for number in range(5):
        worker.submit(lambda number=number: done.append(number))
    with pytest.raises(ZeroDivisionError):
        worker.run(lambda: 1 / 0)
    assert worker.run(done.copy) == [0, 1, 2, 3, 4]
    worker.stop()
    with pytest.raises(rowdelta.StreamError, match=r"counting cannot go on.*closed"):
        worker.run(int)

"""Gives each of a trainer's optimizers a job, where the environment names only one."""

import os
import threading
import weakref

from gradwire import _core
from gradwire._member import Member
from gradwire._replicas import Replicas

_named: "weakref.WeakKeyDictionary[Member, tuple[int, str, Replicas]]" = weakref.WeakKeyDictionary()


def name_job(member: Member, replicas: Replicas, options: _core.Options) -> None:
    """An optimizer beside open ones for other parameters, as in a GAN, gets a name like "run#2"."""
    name = os.environ.get("GRADWIRE_JOB", "").strip()
    if options.job is not None or not name:
        return
    taken = {
        job
        for other, (thread, job, theirs) in list(_named.items())
        if thread == threading.get_ident()
        and hasattr(other, "_worker")
        and not other.closed
        and all(theirs.find(each) is None for each in replicas.parameters)
    }
    candidates = (name if n == 1 else f"{name}#{n}" for n in range(1, len(taken) + 2))
    options.job = job = next(each for each in candidates if each not in taken)
    _named[member] = threading.get_ident(), job, replicas

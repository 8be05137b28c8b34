"""Reading and measuring recording conditions."""

import numpy as np

import embedstore
from embedstore.audio.conditions import measure_conditions
from embedstore.audio.waveform import Waveform
from embedstore.store import conditions


def read_stored_conditions(store):
    """Return the recording conditions of every segment of the store at `store`."""
    opened_store = embedstore.open(store)
    return conditions.read_conditions(opened_store, np.arange(len(opened_store.segments)))


def measure_whole_waveform(samples):
    """Return the recording conditions of `samples` as one segment."""
    return measure_conditions(Waveform.from_samples(np.float32(samples)), [(0, len(samples))])

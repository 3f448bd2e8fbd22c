"""Names for states and actions, and maps."""

from .labels import GAP, Axes, Labels, offer, place, position, refuse_two_readings
from .records import Record, Records, by_field, names_of_fields, record_type
from .text_maps import FLOOR, TERMINAL, WALL, sketch
from .values import (
    as_indices,
    as_written,
    from_numbers,
    index_by_text,
    is_series,
    labels_in,
    refuse_misread,
)

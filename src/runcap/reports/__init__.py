"""Reads what runs have left behind."""

from runcap.reports._advice import Advice, advise_day, advise_runs
from runcap.reports._export import report_json, write_calls_csv, write_csv
from runcap.reports._filters import one_of, parse_filter
from runcap.reports._report import Report, build_report, calls_and_fees, label_of, parse_groupings
from runcap.reports._timeline import (
    Moment,
    Timeline,
    aligned,
    duration,
    kept_result,
    place_of,
    read_timeline,
    run_fields,
    timeline_json,
    tool_fields,
    words_for,
)

__all__ = [
    "Advice",
    "Moment",
    "Report",
    "Timeline",
    "advise_day",
    "advise_runs",
    "aligned",
    "build_report",
    "calls_and_fees",
    "duration",
    "kept_result",
    "label_of",
    "one_of",
    "parse_filter",
    "parse_groupings",
    "place_of",
    "read_timeline",
    "report_json",
    "run_fields",
    "timeline_json",
    "tool_fields",
    "words_for",
    "write_calls_csv",
    "write_csv",
]

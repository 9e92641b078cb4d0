"""python -m benchmarks [SECTION ...] [--databases postgresql mysql sqlite] [--repeats 3]"""

import argparse

from benchmarks import (
    console,
    effects,
    estimates,
    ratios,
    related,
    scale,
    sensor,
    shapes,
    through_dagster,
    tools,
)
from benchmarks.data import bench

SECTIONS = {
    section.__name__: section
    for section in (
        ratios.ratios,
        ratios.own_row,
        related.related,
        ratios.round_trips,
        tools.tools,
        shapes.shapes,
        effects.effects,
        estimates.estimates,
        scale.wide_rows,
        scale.selective,
        scale.scale,
        through_dagster.dagster,
        through_dagster.proof,
        console.console,
        sensor.sensor,  # last, as it leaves a thousand schemas behind
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--databases", nargs="+", default=["postgresql", "mysql", "sqlite"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {min(unknown)}")
    for name in options.databases:
        with bench(name) as database:
            for section in options.sections or SECTIONS:
                for line in SECTIONS[section](database, options.repeats):
                    print(f"{name:<10} {line}", flush=True)


if __name__ == "__main__":
    main()

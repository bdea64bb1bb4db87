"""Run the benchmarks, keep each section's results as JSON, and rewrite the docs' tables and plots from that JSON.

With --model, --text, --quick or --out, the docs are left alone: the tables are printed, and the JSON and the
plots go to --out.
"""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness.paths import BUILD, DOCS, PUBLISHED_RESULTS
from report import pages, results
from report.markdown import render_table
from sections import SECTIONS, Section


def make_parser() -> argparse.ArgumentParser:
    listing = [f"  {section.name:<16}{section.minutes:>3}  {section.summary}" for section in SECTIONS]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="sections, with rough minutes on two cores once the model has a profile:\n" + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all of them")
    parser.add_argument("--model", type=Path, help="a GGUF; default: SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's reference manual")
    parser.add_argument(
        "--conversations", type=Path, help='for agent_day: a {"messages": [...]} on each line; default: made-up ones'
    )
    parser.add_argument("--out", type=Path, help="the folder for JSON and plots; default: build/results")
    parser.add_argument(
        "--work", type=Path, default=BUILD / "bench", help="keeps profiles between runs; default: build/bench"
    )
    parser.add_argument(
        "--plain-server",
        type=Path,
        default=BUILD / "plain-server" / "bin" / "llama-server",
        help="the unpatched llama-server; default: the one that `make plain-server` builds",
    )
    parser.add_argument("--cpu", help="the CPU's name for the results, where the system's own says too little")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="only show that the sections run: tiny sizes and model")
    mode.add_argument("--render", action="store_true", help="measure nothing; rewrite the docs from their JSON")
    mode.add_argument("--check", action="store_true", help="measure nothing; fail if a table differs from its JSON")
    return parser


def choose_sections(names: list[str]) -> list[Section]:
    by_name = {section.name: section for section in SECTIONS}
    for name in names:
        if name not in by_name:
            raise ValueError(f"there is no section {name!r}; --help lists them")
    return [by_name[name] for name in names or by_name]


def choose_results_folder(flags: argparse.Namespace) -> Path:
    """Return the folder for the JSON. Only a full run on the default model and text may replace the docs' results."""
    is_standard_run = not (flags.quick or flags.model or flags.text)
    if flags.out is None:
        return PUBLISHED_RESULTS if is_standard_run else BUILD / "results"
    folder: Path = flags.out.resolve()
    if folder.is_relative_to(DOCS) and not is_standard_run:
        raise ValueError("with --quick, --model or --text, --out must be outside docs/")
    return folder


def draw_plots(tables: results.Tables, folder: Path) -> None:
    # matplotlib is imported late, so that --check runs without it.
    from report import plots

    plots.draw_all(tables, folder)


def publish(tables: results.Tables, folder: Path) -> None:
    """Print a section's tables and draw its plots. If they are the docs' results, rewrite the pages too."""
    for name, table in tables.items():
        print(f"\n{name}:\n\n{render_table(table)}", flush=True)
    if folder == PUBLISHED_RESULTS:
        pages.rewrite(results.load_all(folder))
        draw_plots(tables, DOCS)
    else:
        draw_plots(tables, folder)


def measure(sections: list[Section], flags: argparse.Namespace, folder: Path) -> list[str]:
    """Run the sections, and return the names of those that failed. One failure does not stop the others."""
    # llama.cpp is imported late, so that --render and --check run without it.
    from harness.bench import Bench, Inputs
    from harness.machine import describe_machine
    from harness.texts import read_text

    inputs = Inputs(
        model=flags.model.resolve(strict=True) if flags.model else None,
        text=read_text(flags.text) if flags.text else None,
        conversations=flags.conversations,
        work=flags.work.resolve(),
        plain_server=flags.plain_server.absolute(),
        is_quick=flags.quick,
    )
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for section in sections:
        print(f"\n== {section.name}: {section.summary}", flush=True)
        began = time.monotonic()
        os.environ["KVSEQ_HOT_SIZE"] = "" if section.has_raw_tier else "0"
        try:
            with tempfile.TemporaryDirectory() as scratch:
                tables: results.Tables = pkgutil.resolve_name(section.function)(Bench(inputs, Path(scratch)))
            for table in tables.values():
                table.machine = describe_machine(flags.cpu)
            results.save(tables, folder / f"{section.name}.json")
            publish(tables, folder)
        except results.BenchError as error:
            print(f"{section.name}: {error}", file=sys.stderr)
            failed.append(section.name)
        except Exception:
            traceback.print_exc()
            failed.append(section.name)
        print(f"\n== {section.name} took {time.monotonic() - began:.0f} s", flush=True)
    return failed


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    try:
        if flags.render:
            tables = results.load_all(PUBLISHED_RESULTS)
            pages.rewrite(tables)
            draw_plots(tables, DOCS)
        elif flags.check:
            problems = pages.check(results.load_all(PUBLISHED_RESULTS))
            if problems:
                sys.exit("\n".join(problems))
        else:
            failed = measure(choose_sections(flags.sections), flags, choose_results_folder(flags))
            if failed:
                sys.exit(f"These sections failed: {', '.join(failed)}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

"""Hand every work to pytest-benchmark, as a group with one benchmark for each contender.

pytest-benchmark times one test after another, but contenders must take turns. So the first test of a work
measures all of them, and each test then plays its own rounds back on the clock that pytest-benchmark reads.
"""

import pytest

from .contenders import BY_HAND, LIBRARIES, Unavailable
from .timing import CLOCK
from .works import SECTIONS

SECTION_OF = {work: section for section, works in SECTIONS.items() for work in works}


def pytest_generate_tests(metafunc):
    cases = [(work, name) for work in SECTION_OF for name in (*work.contenders, *work.references)]
    if option := metafunc.config.getoption("contenders"):
        known, wanted = {name.lower() for _, name in cases}, set(option.lower().split(","))
        if wanted - known:
            raise pytest.UsageError(
                f"unknown contenders {sorted(wanted - known)}; choose from {sorted(known)}"
            )
        cases = [(work, name) for work, name in cases if name.lower() in wanted]
    metafunc.parametrize(
        ("work", "contender"),
        [pytest.param(work.name, name, id=f"{work.name}-{name}") for work, name in cases],
    )


@pytest.fixture(scope="session")
def measure(request):
    """Measure a work once, with all of its selected contenders."""
    option, measured = request.config.getoption, {}
    cases = [item.callspec.params for item in request.session.items if "measure" in item.fixturenames]

    def results(work):
        if work not in measured:
            measured[work] = None
            names = [case["contender"] for case in cases if case["work"] == work.name]
            measured[work] = work.measure(work, names, work.setup.scaled(option("scale")), option("rounds"))
        return measured[work] or pytest.skip("this work has failed for its first contender")

    return results


@pytest.mark.benchmark(timer=CLOCK.read)
def test_work(benchmark, measure, record_property, work, contender):
    work = next(candidate for candidate in SECTION_OF if candidate.name == work)
    results = measure(work)
    result = results[contender]
    if isinstance(result, Unavailable):
        pytest.skip(f"{contender}: {result}")
    if result.bytes_per_step is not None:
        record_property("bytes a step", result.bytes_per_step)

    benchmark.group = work.name
    benchmark.extra_info.update(
        section=SECTION_OF[work],
        position=list(SECTION_OF).index(work),
        works_in_suite=len(SECTION_OF),
        title=work.title,
        capacity=work.setup.capacity,
        targets=work.targets,
        headline=work.headline,
        curve=work.curve,
        absent={name: str(other) for name, other in results.items() if isinstance(other, Unavailable)},
        role="library" if contender in LIBRARIES else "by hand" if contender in BY_HAND else "other",
        bytes_per_step=result.bytes_per_step,
    )
    CLOCK.play(benchmark, result.seconds)

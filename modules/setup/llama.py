"""Tries the builds of llama.cpp from best to worst until one works, and records the outcome."""

from contextlib import suppress

from modules.setup import requirements
from modules.setup.builds import Build, llama_builds, llama_index
from modules.setup.environment import Environment, SetupError, digest, say
from modules.setup.llama_wheels import BuildFailed, install_build, run_trial
from modules.setup.machine import Machine
from modules.setup.packages import how_to_retry
from modules.setup.record import EXISTING, Failure, Record, read_record, write_record


class LlamaInstaller:
    def __init__(self, environment: Environment, machine: Machine) -> None:
        self._environment, self._machine = environment, machine
        self._requirement = requirements.extras()["gguf"][0]
        self._builds = llama_builds(machine)
        self._digest = digest(machine, self._builds)
        self._is_installed = requirements.is_in_range(environment.version_of("llama-cpp-python"), self._requirement)
        self._record = read_record(environment.folder)
        # The record no longer holds if Tiller needs another version, or if the user has added or removed the package.
        if (record := self._record) and (record.requirement != self._requirement or not self._agrees_with(record)):
            self._record = None

    def _agrees_with(self, record: Record) -> bool:
        return bool(record.build) == self._is_installed or any(each.build == EXISTING for each in record.failures)

    def before_start(self, keeps_any: bool) -> None:
        """Chooses a build unless one is already recorded for this machine. Tiller starts even if no build works."""
        record = self._record
        if record and (keeps_any or record.machine_digest == self._digest or self._is_best(record)):
            if not keeps_any and record.backend in ("", "CPU") and record.failures and self._wants_gpu():
                say(self._summary(record))
            return
        if self._is_installed and (record is None or record.build == EXISTING) and self._keep_existing():
            return
        # Compiling takes minutes, and many models run on the CPU without llama.cpp, so it waits until a model needs it.
        record = self._try_in_order([build for build in self._builds if build.name != "source-cpu"])
        if record.failures:
            say(self._summary(record))

    def install(self) -> None:
        """Tries every build again, starting with the best."""
        record = self._try_in_order(self._builds)
        if not record.build:
            raise SetupError(f"{self._summary(record)}{self._compiler_advice()}")
        say(self._summary(record))

    def _is_best(self, record: Record) -> bool:
        return bool(self._builds) and record.build == self._builds[0].name and not record.failures

    def _wants_gpu(self) -> bool:
        return any(build.backend != "CPU" for build in self._builds)

    def _keep_existing(self) -> bool:
        """Keeps a build that the user installed if it uses the GPU, or if the machine has no GPU to use."""
        with suppress(BuildFailed):
            backend = "GPU" if self._wants_gpu() else "CPU"
            run_trial(self._environment, backend)
            self._save(EXISTING, backend, [])
            return True
        return False

    def _try_in_order(self, builds: list[Build]) -> Record:
        failures: list[Failure] = []
        for build in builds:
            try:
                self._try(build)
                return self._save(build.name, build.backend, failures)
            except BuildFailed as failure:
                failures.append(Failure(build.name, str(failure)))
        return self._fall_back(failures) if self._is_installed else self._save("", "", failures)

    def _fall_back(self, failures: list[Failure]) -> Record:
        """Keeps the installed build, on whichever device it still works, because no other could be installed."""
        name, backend = (self._record.build, self._record.backend) if self._record else ("", "")
        try:
            if self._wants_gpu() and backend != "CPU":
                with suppress(BuildFailed):
                    run_trial(self._environment, "GPU")
                    return self._save(name or EXISTING, backend or "GPU", failures)
            run_trial(self._environment, "CPU")
            return self._save(name or EXISTING, "CPU", failures)
        except BuildFailed as failure:
            return self._save("", "", [*failures, Failure(EXISTING, str(failure))])

    def _try(self, build: Build) -> None:
        if self._record and self._record.build == build.name:
            with suppress(BuildFailed):  # If the installed copy fails, a fresh one may still work.
                return run_trial(self._environment, build.backend)
        slowly = "; compiling it takes a while" if build.is_from_source else ""
        say(f"Getting llama.cpp for {build.backend} ({build.name}){slowly}. {build.reason}")
        return install_build(self._environment, build, self._requirement)

    def _save(self, build: str, backend: str, failures: list[Failure]) -> Record:
        record = Record(build, backend, tuple(failures), self._requirement, self._digest)
        write_record(self._environment.folder, record)
        return record

    def _summary(self, record: Record) -> str:
        outcome = f"uses the {record.build} build" if record.build else "is not installed"
        if record.backend == "CPU" and self._wants_gpu():
            outcome += ", so the GPU will stay idle for GGUF files"
        if not record.failures:
            return f"llama.cpp {outcome}."
        reasons = "; ".join(f"{each.build}: {each.reason}" for each in record.failures)
        return f"llama.cpp {outcome} ({reasons}). {how_to_retry('gguf')}"

    def _compiler_advice(self) -> str:
        if not self._machine.has_cpp_compiler:
            tools = {"macOS": "`xcode-select --install`", "Windows": "Visual Studio's Build Tools"}
            means = "A build" if llama_index() else "Ready-made wheels are turned off, and a build"
            return f" {means} from source needs a C++ compiler: {tools.get(self._machine.system, 'g++')}."
        return "" if self._machine.has_long_paths else " A build from source needs Windows' long paths turned on."

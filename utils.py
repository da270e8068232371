"""The released helpers, for scripts of your own. They are defined in runtime/."""

from collections.abc import Iterable

from runtime import machine, messages, run_folder, storage

UserError, one_line_errors, T = messages.UserError, messages.one_line_errors, messages.T
say, is_main, Progress = messages.say, messages.is_main, messages.Progress
command, duration = messages.command, messages.duration
choose_device = machine.choose_device
RunFolder, mix_seed = run_folder.RunFolder, run_folder.mix_seed
FORMAT, check_format, read_history = storage.FORMAT, storage.check_format, storage.read_history
read_text, read_json, write_json = storage.read_text, storage.read_json, storage.write_json
write_atomically, load_tensors = storage.write_atomically, storage.load_tensors
unpickle, NUMPY_GLOBALS = storage.unpickle, storage.NUMPY_GLOBALS


def note_unused(given: Iterable[str], unused: set[str], space: str) -> None:
    for line in messages.no_effect(given, dict.fromkeys(unused, f"in the {space} space")):
        say(f"note: {line}")

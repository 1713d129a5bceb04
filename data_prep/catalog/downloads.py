"""Find a benchmark's raw files in the cache, and download those that have a known checksum."""

from pathlib import Path

from data_prep.cache import get_cache_directory
from data_prep.catalog.benchmarks import Benchmark
from data_prep.errors import DataError
from data_prep.file_listing import is_system_file


def fetch_raw_files(benchmark: Benchmark) -> Path:
    """Return the cache directory of the benchmark's raw files, downloading any that are missing.

    Nothing is downloaded if the user has put other files in that directory.

    Raises:
        DataError: If the benchmark has no download, or a download fails or has the wrong checksum.
    """
    directory = get_cache_directory() / "raw" / benchmark.name
    remedy = (
        f"Download {benchmark.required_files}. Put the files in {directory}, or pass their path "
        "instead of the dataset name."
    )
    downloads = {download.url.rpartition("/")[2]: download for download in benchmark.downloads}
    existing_names = {path.name for path in directory.glob("*") if not is_system_file(path.name)}
    if existing_names - downloads.keys():
        return directory
    if not downloads:
        raise DataError(f"{benchmark.name} cannot be downloaded automatically. {remedy}")
    for filename in sorted(downloads.keys() - existing_names):
        from data_prep.catalog.http_download import download_file  # Imports Requests.

        try:
            download_file(downloads[filename], directory / filename)
        except DataError as error:
            raise DataError(f"{error} {remedy}") from None
    return directory

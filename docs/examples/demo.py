"""What `make demo` runs."""

import adaptive_rate
import downloads
import unknown_limit

if __name__ == "__main__":
    for example in (unknown_limit, downloads, adaptive_rate):
        example.main()
        print()

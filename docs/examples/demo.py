"""What `make demo` runs."""

import killed_and_resumed
import unknown_limit

if __name__ == "__main__":
    for example in (unknown_limit, killed_and_resumed):
        example.main()
        print()

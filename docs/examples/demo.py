"""What `make demo` runs."""

import embeddings
import killed_and_resumed
import unknown_limit

if __name__ == "__main__":
    for example in (unknown_limit, killed_and_resumed, embeddings):
        example.main()
        print()

"""One folder per op. These modules are private: `padless` exports the public functions."""

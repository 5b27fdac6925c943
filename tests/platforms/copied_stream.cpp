#include "platform.cpp"

int main() {
    auto read_one_digit = [](void *output, uint64_t offset, size_t) -> size_t {
        *static_cast<char *>(output) = char('0' + offset);
        return offset < 10;
    };
    FILE *stream = shim::open_stream(read_one_digit, 10);
    char text[32];
    puts(fileno(stream) >= 0 ? "a real file" : "a cookie");
    puts(fgets(text, sizeof text, stream));
    try {
        shim::open_stream(read_one_digit, 11);
    } catch (const std::runtime_error &error) {
        puts(error.what());
    }
}

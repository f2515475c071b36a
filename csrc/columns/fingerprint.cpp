// out[i] = FarmHash's Fingerprint64 of string i, which is the hash behind TensorFlow's ids.
//
//   data     [M]      bytes
//   offsets  [N + 1]  int32 or int64: string i is data[offsets[i]:offsets[i + 1]]
//   out      [N]      uint64
//
// This is Arrow's layout, read where it lies. A binding that takes one Python string at a time
// spends nearly all its time on making and passing the strings.
#include <bit>
#include <charconv>
#include <cstring>

#include "core/array.h"

namespace padless {
namespace {

static_assert(std::endian::native == std::endian::little, "the hash reads little-endian words");

using Word = uint64_t;
using std::rotr;

constexpr Word kPrime0 = 0xC3A5C85C97CB3127;
constexpr Word kPrime1 = 0xB492B66FBE98F273;
constexpr Word kPrime2 = 0x9AE16A3B2F90404F;

template <class T = Word>
Word word_at(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

Word fold(Word value) { return value ^ (value >> 47); }

Word merge(Word first, Word second, Word factor) {
  return fold((second ^ fold((first ^ second) * factor)) * factor) * factor;
}

Word up_to_16_bytes(const uint8_t* s, Word size) {
  const Word factor = kPrime2 + 2 * size;
  if (size >= 8) {
    const Word head = word_at(s) + kPrime2, tail = word_at(s + size - 8);
    return merge(rotr(tail, 37) * factor + head, (rotr(head, 25) + tail) * factor, factor);
  }
  if (size >= 4) {
    return merge(size + (word_at<uint32_t>(s) << 3), word_at<uint32_t>(s + size - 4), factor);
  }
  if (size == 0) return kPrime2;
  const Word front = s[0] + (Word{s[size / 2]} << 8), back = size + (Word{s[size - 1]} << 2);
  return fold((front * kPrime2) ^ (back * kPrime0)) * kPrime2;
}

Word up_to_64_bytes(const uint8_t* s, Word size) {
  const uint8_t* end = s + size;
  const Word factor = kPrime2 + 2 * size;
  const auto rotated = [](Word a, Word b, Word c, Word d) {
    return rotr(a + b, 43) + rotr(c, 30) + d;
  };
  const Word head = word_at(s) * (size <= 32 ? kPrime1 : kPrime2), next = word_at(s + 8);
  const Word tail = word_at(end - 8) * factor;
  const Word sum = rotated(head, next, tail, word_at(end - 16) * kPrime2);
  const Word outer = merge(sum, head + rotr(next + kPrime2, 18) + tail, factor);
  if (size <= 32) return outer;

  const Word third = word_at(s + 16) * factor, fourth = word_at(s + 24);
  const Word left = (sum + word_at(end - 32)) * factor;
  const Word right = (outer + word_at(end - 24)) * factor;
  return merge(rotated(third, fourth, left, right), third + rotr(fourth + head, 18) + left, factor);
}

struct Lanes {
  Word low = 0, high = 0;
};

Lanes mix_32_bytes(const uint8_t* s, Word first_seed, Word second_seed) {
  const Word start = first_seed + word_at(s), last = word_at(s + 24);
  const Word sum = start + word_at(s + 8) + word_at(s + 16);
  return {sum + last, rotr(second_seed + start + last, 21) + rotr(sum, 44) + start};
}

Word over_64_bytes(const uint8_t* s, Word size) {
  constexpr Word kSeed = 81;
  Word x = kSeed * kPrime2 + word_at(s), y = kSeed * kPrime1 + 113;
  Word z = fold(y * kPrime2 + 113) * kPrime2;
  Lanes v, w;
  const auto absorb = [&](const uint8_t* block, Word factor, Word weight) {
    const Word mixed = (rotr(x + y + v.low + word_at(block + 8), 37) * factor) ^ (w.high * weight);
    y = rotr(y + v.high + word_at(block + 48), 42) * factor + v.low * weight + word_at(block + 40);
    x = rotr(z + w.low, 33) * factor;
    z = mixed;
    v = mix_32_bytes(block, v.high * factor, mixed + w.low);
    w = mix_32_bytes(block + 32, x + w.high, y + word_at(block + 16));
  };
  for (Word block = 0; block < (size - 1) / 64; ++block) absorb(s + 64 * block, kPrime1, 1);

  // The last block is the final 64 bytes, so it may overlap the one before.
  const Word factor = kPrime1 + 2 * (z & 0xFF);
  w.low += (size - 1) % 64;
  v.low += w.low;
  w.low += v.low;
  absorb(s + size - 64, factor, 9);
  return merge(merge(v.low, w.low, factor) + fold(y) * kPrime0 + z,
               merge(v.high, w.high, factor) + x, factor);
}

Word fingerprint(const uint8_t* s, Word size) {
  if (size <= 16) return up_to_16_bytes(s, size);
  return size <= 64 ? up_to_64_bytes(s, size) : over_64_bytes(s, size);
}

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Offset>
void fingerprint_strings(Vector<const uint8_t> data, Vector<const Offset> offsets,
                         Vector<Word> out) {
  if (offsets.size() != out.size() + 1) throw std::invalid_argument("offsets must be [N + 1].");
  for (size_t i = 0; i < out.size(); ++i) {
    const int64_t begin = offsets(i), end = offsets(i + 1);
    if (begin < 0 || end < begin || size_t(end) > data.size()) {
      throw std::invalid_argument("string " + std::to_string(i) + " lies outside its array.");
    }
    out(i) = fingerprint(data.data() + begin, end - begin);
  }
}

// The same for the decimal text of each integer.
void fingerprint_integers(Vector<const int64_t> values, Vector<Word> out) {
  if (values.size() != out.size()) throw std::invalid_argument("out must be [N].");
  for (size_t i = 0; i < out.size(); ++i) {
    char text[64];
    const char* end = std::to_chars(text, text + sizeof(text), values(i)).ptr;
    out(i) = fingerprint(reinterpret_cast<const uint8_t*>(text), end - text);
  }
}

}  // namespace

// Arrow's memory is read-only, which a tensor cannot be, so these take NumPy arrays.
void bind_fingerprint(nb::module_& m) {
  const auto exact = nb::arg().noconvert();
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  m.def("fingerprint_strings", fingerprint_strings<int32_t>, exact, exact, exact, unlocked);
  m.def("fingerprint_strings", fingerprint_strings<int64_t>, exact, exact, exact, unlocked);
  m.def("fingerprint_integers", fingerprint_integers, exact, exact, unlocked);
}

}  // namespace padless

// The two 4-bit formats: what each code means, and which code a value gets.
#pragma once

#include "format/portable.h"

namespace bnb {

// A value's rank is the number of cuts strictly below it.
struct Codebook4 {
  float values[16];
  float cuts[15];
  uint8_t code_of_rank[16];
  bool sign_bit;  // bit 3 negates, and the cuts mirror each other around zero
};

#ifndef __METAL_VERSION__  // whose kernels get a codebook as an argument
BNB_FORMAT constexpr Codebook4 nf4_codebook() {
  Codebook4 book{{-1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                  0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1.0F},
                 {},
                 {},
                 false};
  for (int i = 0; i < 15; ++i) book.cuts[i] = float((double(book.values[i]) + book.values[i + 1]) / 2);
  for (int i = 0; i < 16; ++i) book.code_of_rank[i] = uint8_t(i);
  return book;
}

BNB_FORMAT constexpr Codebook4 fp4_codebook() {
  constexpr float magnitudes[8] = {0.0F, 1.0F / 192, 2.0F / 3, 1.0F, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F};
  constexpr uint8_t ascending[8] = {0, 1, 6, 7, 4, 5, 2, 3};
  // The format fixes these digits. They are not all true midpoints.
  constexpr float cuts[8] = {0.0F,        0.00260417F, 0.0859375F, 0.20833333F,
                             0.29166667F, 0.4166667F,  0.583333F,  0.8333333F};
  Codebook4 book{{}, {}, {}, true};
  for (int i = 0; i < 8; ++i) {
    book.values[i] = magnitudes[i];
    book.values[8 + i] = -magnitudes[i];
    book.code_of_rank[8 + i] = ascending[i];
    book.code_of_rank[7 - i] = uint8_t(ascending[i] | 8);
    book.cuts[7 + i] = cuts[i];
    book.cuts[7 - i] = just_below(-cuts[i]);
  }
  return book;
}
#endif

// The first of two elements is the high nibble.
BNB_FORMAT constexpr int code_in_byte(uint8_t byte, int64_t element) {
  return (element & 1) != 0 ? byte & 15 : byte >> 4;
}

}  // namespace bnb
